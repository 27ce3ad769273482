# What scripts/demo serves. It makes the files named here, and packs them with this folder.
minWorkers: 1
maxWorkers: 1
batchSize: 8
maxBatchDelay: 1

models:
  resnet: # TorchScript
    path: resnet/model.pt
    task: image-classification
    labels: resnet/index_to_name.json
    resize: 256
    interpolation: bicubic
  sentiment: # This and the next two are on the Hugging Face hub.
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    task: text-classification
  embed:
    path: sentence-transformers/all-MiniLM-L6-v2
    task: text-embedding
  names:
    path: dslim/bert-base-NER
    task: token-classification
    options: {aggregation_strategy: first}
  palette: # An archive for stock TorchServe, run by its own handler.
    path: palette.mar
  album:
    class: pipelines:Album
    uses: [resnet, embed]
    options:
      albums: [pets, food and drink, space travel, vehicles]
  truncated: # The first megabyte of resnet's file, as an interrupted download would leave it.
    path: truncated.pt
    required: false

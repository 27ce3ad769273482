# One worker of two DeepSpeed ranks, serving a chat model from the Hugging Face hub.
minWorkers: 1
maxWorkers: 1
parallelType: tp
torchrun:
  nproc-per-node: 2
  rdzv-backend: loadbay # torchrun's own would listen on every interface.

batchSize: 8 # requests at once, of any route
maxBatchDelay: 1

models:
  chat:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    task: text-generation
    dtype: float32
    max_length: 2048

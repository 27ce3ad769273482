"""Weights that are missing, or do not match the model."""

from loadbay.failures.failure import Kind
from loadbay.failures.signatures.signature import Signature

ROWS = (
    Signature(
        Kind.WEIGHTS_MISMATCH,
        "Target modules * not found in the base model",
        message="The adapter names layers that the base model lacks.",
        hint="Load it on the base model that its adapter_config.json names, or correct `target_modules`.",
        source="PEFT",
    ),
    Signature(
        Kind.WEIGHTS_MISMATCH,
        """
        key(s) in state_dict: "module.{key}
        unexpected key "module.{key}" in state_dict
        key(s) in state_dict: "_orig_mod.
        """,
        message="The checkpoint's keys and the model's differ by a prefix.",
        hint="DataParallel adds `module.` and torch.compile adds `_orig_mod.`. Strip it from the keys if "
        "they are unexpected, or load into `model.module` if they are missing.",
        source="torch",
    ),
    Signature(
        Kind.VERSION_MISMATCH,
        """
        loading state_dict * key(s) in state_dict: {owner} embeddings.position_ids
        loading state_dict * key(s) in state_dict: embeddings.position_ids
        """,
        message="Another release of transformers saved the checkpoint: only 3.1 to 4.30 save `position_ids`.",
        hint="If no other key is listed, load with `strict=False`, or use the release that saved it: 4.31 "
        "is the boundary. If others are, the model's architecture differs too.",
        source="torch, transformers",
    ),
    Signature(
        Kind.WEIGHTS_MISMATCH,
        """
        Unexpected key(s) in state_dict: "epoch"
        Unexpected key(s) in state_dict: "state_dict"
        Unexpected key(s) in state_dict: "model_state_dict"
        Unexpected key(s) in state_dict: * "optimizer
        """,
        message="The file is a training checkpoint, with the weights under one of its keys.",
        hint="Load that entry, as in `checkpoint['state_dict']` or `checkpoint['model']`, or save it alone.",
        source="torch",
    ),
    Signature(
        Kind.WEIGHTS_MISMATCH,
        """
        copying a param with shape
        copying a param of
        Trying to set a tensor of shape
        """,
        message="A tensor in the file has another shape than the model's.",
        hint="Build the model with the sizes that it was trained with, starting from {key}: most often the "
        "number of classes, the vocabulary or the variant differs. If the config is the checkpoint's own, "
        "upgrade the library. A size of 0 means that ZeRO or FSDP shards were not gathered.",
        source="torch, accelerate",
    ),
    Signature(
        Kind.META_TENSOR,
        """
        Cannot copy out of meta tensor
        cannot be called on meta tensors
        Tensor on device meta
        is not on the expected device meta
        is on the meta device, we need a value
        Expected all tensors to be on the same device * meta
        with arguments from the 'Meta' backend
        Meta tensors are not supported
        Meta Tensor checkpoint loading not supported
        from_pretrained with a meta device context
        """,
        message="The model holds meta tensors, which have a shape but no data.",
        hint="Fill every parameter and buffer before use: list every shard, or `load_state_dict(state, "
        "assign=True)`.",
        source="torch, accelerate, transformers, DeepSpeed",
    ),
    Signature(
        Kind.WEIGHTS_MISMATCH,
        """
        Error(s) in loading state_dict
        Missing key(s) in state_dict
        Unexpected key(s) in state_dict
        unexpected key * in state_dict
        While copying the parameter named
        does not have a parameter or a buffer named
        You set ignore_mismatched_sizes to False
        because * expected shape * but got
        weights were not initialized from checkpoint
        File does not contain tensor
        Loading a quantized checkpoint into non-quantized
        issues during automatic conversion of the weights
        key * is not found in the checkpoint
        Attempted to load weight * into parameter
        state dictionary of the model you are trying to load is corrupted
        """,
        message="The file's tensors do not match the model's parameters.",
        hint="Build the model with the architecture and sizes that the checkpoint was saved from. Strip any "
        "`module.` prefix from its keys, and take them out of a wrapper such as `checkpoint['state_dict']`.",
        source="torch, accelerate, transformers, safetensors",
    ),
)

from standin_runtime import neuron_cores_context

__all__ = ["neuron_cores_context"]

"""The text tasks as llama.cpp runs them. Its backend names them in `own_tasks`."""

"""What `TorchLLM` and `VLLM` share: options, prompts and text. Importing it imports no torch."""

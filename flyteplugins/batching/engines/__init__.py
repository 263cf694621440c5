"""One module or package for each way of running records. Only these import torch or vllm."""

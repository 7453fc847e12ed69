"""GGUF files, and what llama.cpp's converter does to a model."""

"""The llama.cpp back end, on llama-cpp-python."""

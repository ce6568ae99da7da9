"""The llama.cpp trees inside the source releases of llama-cpp-python."""

"""The in-process inference engine. It runs one request at a time, on native CPU kernels or on torch."""

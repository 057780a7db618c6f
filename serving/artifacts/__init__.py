"""Built models on local disk: downloading them, verifying them and reading their tensors."""

"""The predictor: prompt formatting, best-of-N selection and perplexity. It holds no weights, and calls an engine."""

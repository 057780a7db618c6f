"""The base class of the dynamic providers, and the providers that both targets share."""

"""Pulumi components, and thin dynamic providers over the other packages."""

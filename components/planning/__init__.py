"""Decides what a stack will deploy. All of this runs before any resource is declared."""

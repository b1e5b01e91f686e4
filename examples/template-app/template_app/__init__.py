"""Masked training in an app that is laid out like Flower's templates."""

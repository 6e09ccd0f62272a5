"""Pickles made by hooklog 0.1 name `Finding` by this module."""

from hooklog.schema.documents import Finding

__all__ = ["Finding"]

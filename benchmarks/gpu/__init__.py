"""Prove hooklog on a GPU in under ten minutes. Run: make gpu-check"""

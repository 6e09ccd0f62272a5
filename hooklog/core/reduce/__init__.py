"""Reading one tensor that lies on a device: by PyTorch's operations, or by one fused Triton kernel."""

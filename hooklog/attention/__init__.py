"""Find attention and routing among a module's operations. It is imported only when `record` has one of them."""

"""When steps begin and end, which are sampled, and the life of each sample."""

"""FedAvg and its weighted variants: in clear, masked, or under Paillier encryption."""

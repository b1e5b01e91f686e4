"""How non-IID the clients' classes are, and which strategy wins on them."""

"""Tool calls: how each family spells them, the grammar that holds it to that, and reading them."""

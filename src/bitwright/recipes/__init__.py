"""A recipe is a storage and a kernel. A target admits some recipes, and a plan gives one to each layer."""

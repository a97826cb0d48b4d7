"""What the devices and their links can do, and what work and transfers cost on them."""

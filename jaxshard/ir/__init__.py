"""The program that every stage works on, and how its arrays may lie on a mesh."""

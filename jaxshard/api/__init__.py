"""The decorator: arguments, pins and meshes on the way in, and cached calls on the way out."""

"""An output folder: its manifest, model files and commits, and how to undo its edits."""

"""The run folder and TensorBoard: writing, reading and exporting. See docs/run-folder.md."""

"""The jobs behind `bitwright boost`: training from a table on disk, and predicting for one."""

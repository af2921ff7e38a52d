"""The runtimes that open, run and time a model. No other package imports one."""

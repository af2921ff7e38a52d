"""OpenVINO's plug-in for CPUs."""

"""What makes torch's operations repeat: its switches, and stand-ins for the kernels that it refuses."""

"""Building blocks of spiking image models."""

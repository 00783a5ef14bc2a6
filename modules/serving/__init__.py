"""What all front ends share: the generator, the loaded models, the request queue and the metrics."""

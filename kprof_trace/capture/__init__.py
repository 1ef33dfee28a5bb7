"""Records a running job. Only this package imports torch, tinygrad or CUDA, and only once the job has."""

"""One worker's inference engine: block pool, scheduler, runner, models and kernels."""

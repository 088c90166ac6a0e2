"""What prefill and decode workers share: the step loop, router streams and moves."""

"""What is known of transformers, TRL, PEFT, Accelerate and the frameworks that build on them."""

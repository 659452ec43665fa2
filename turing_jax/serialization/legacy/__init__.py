"""All that is known of formats 1 to 7. Only the loading of models and runs imports it."""

"""Loading and saving: configs, shards, Hub access, the stub and standalone folders."""

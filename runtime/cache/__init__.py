"""The KV cache and prefix caching. `KvCache` owns all cached state; nothing outside this folder changes it."""

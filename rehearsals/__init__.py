"""The large configs, the manifests and real coding agents on real Ray: `make rehearse`. CI has no time for them."""

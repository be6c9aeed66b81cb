"""The large configs and the manifests on real Ray: `make rehearse`. They take ten minutes that CI does not have."""

repo:
  namespace: weft
  api: v2.2  # Spack 0.23 ignores this.

apiVersion: v2
name: containerd-shim-sandbox
description: Installs the containerd shim io.containerd.sandbox.v2 on the nodes of a cluster
type: application
# make dist sets both.
version: 0.0.0
appVersion: 0.0.0
home: https://github.com/sandboxshim/sandboxshim

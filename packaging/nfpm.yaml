# Read by dist.sh, which sets the variables.
name: containerd-shim-sandbox
arch: ${GOARCH}
platform: linux
version: ${VERSION}
release: "1"
section: admin
priority: optional
maintainer: The sandboxshim authors
homepage: https://github.com/sandboxshim/sandboxshim
license: Apache-2.0
description: |-
  containerd runtime shim that keeps exits across restarts
  Provides the runtime io.containerd.sandbox.v2, a drop-in for
  io.containerd.runc.v2, and the operator's command sandboxctl.

# There is no dependency on containerd or runc: they come from packages of many
# names, and often from none.

contents:
  - src: ${STAGE}/bin/*
    dst: /usr/bin/
    expand: true
  # No script enables these. The drop-ins have the units of containerd and Docker pull in those for recover.
  - src: ${STAGE}/lib/systemd/system/sandbox-*
    dst: /usr/lib/systemd/system/
    expand: true
  - src: ${STAGE}/lib/systemd/system/containerd.service.d/*
    dst: /usr/lib/systemd/system/containerd.service.d/
    expand: true
  - src: ${STAGE}/lib/systemd/system/docker.service.d/*
    dst: /usr/lib/systemd/system/docker.service.d/
    expand: true
  - src: LICENSE
    dst: /usr/share/doc/containerd-shim-sandbox/copyright
    packager: deb
    file_info: {mode: 0644}
  - src: LICENSE
    dst: /usr/share/licenses/containerd-shim-sandbox/LICENSE
    type: license
    packager: rpm
    file_info: {mode: 0644}

# The ledger is not the package's, so neither removal nor purge touches it.
scripts:
  preinstall: packaging/preinstall.sh
  postinstall: packaging/postinstall.sh

rpm:
  # The default is the builder's host name, which would not reproduce.
  buildhost: localhost

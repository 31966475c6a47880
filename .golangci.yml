version: "2"

run:
  build-tags:
    - failpoints

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        imports-run-down:
          files:
            - ${base-path}/internal/**
            - "!$test" # The writer's tests check it through the public reader.
          deny:
            - pkg: github.com/sandboxshim/sandboxshim/ledger
              desc: the public API is built on internal/, so use internal/ledger
            - pkg: github.com/sandboxshim/sandboxshim/reattach
              desc: the public API is built on internal/, so its users belong above it
    govet:
      enable:
        - nilness
        - unusedwrite
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
    rules:
      # Exported names need a comment where they are a promise to users.
      - path: (^|/)internal/
        linters: [revive]
        text: "^exported: exported"

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/sandboxshim/sandboxshim

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

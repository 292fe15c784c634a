apiVersion: v2
name: phalanx
description: Phalanx nodes, each with its own volume and its own key
version: 0.1.0

apiVersion: v2
name: varek
description: Confines annotated pods' containers from their node, and leaves signed evidence
type: application
version: 0.2.0
appVersion: 0.2.0
# ValidatingAdmissionPolicy is stable from 1.30.
kubeVersion: ">=1.30.0-0"

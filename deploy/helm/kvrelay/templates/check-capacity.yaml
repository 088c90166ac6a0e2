{{- /*
Makes nothing. It refuses Pods that could not be placed even if the nodes ran nothing else.
What other workloads hold, and what taints and affinity rule out, only the scheduler can tell.
*/}}
{{- $nodes := list }}
{{- if .Values.checkCapacity }}
  {{- $nodes = (lookup "v1" "Node" "" "").items }}
{{- end }}
{{- $problems := list }}
{{- $totals := dict }}
{{- $usable := dict }}
{{- range $component := ternary list (prepend (include "kvrelay.pools" $ | splitList " ") "router") (empty $nodes) }}
  {{- $own := include "kvrelay.values" (list $ $component) | fromJson }}
  {{- $selector := $own.nodeSelector | default dict }}
  {{- $matching := list }}
  {{- range $node := $nodes }}
    {{- $matches := true }}
    {{- range $label, $value := $selector }}
      {{- $matches = and $matches (eq (get ($node.metadata.labels | default dict) $label) $value) }}
    {{- end }}
    {{- if $matches }}
      {{- $matching = append $matching $node }}
      {{- $_ := set $usable $node.metadata.name $node }}
    {{- end }}
  {{- end }}
  {{- if and $own.replicas (not $matching) }}
    {{- $problems = append $problems (printf "no node has the labels of %s.nodeSelector, %s" $component (toJson $selector)) }}
    {{- continue }}
  {{- end }}
  {{- if and $own.hostNetwork (gt (int $own.replicas) (len $matching)) }}
    {{- $problems = append $problems (printf "%s needs a node for each of its %v Pods, since it has hostNetwork, and has %d" $component $own.replicas (len $matching)) }}
  {{- end }}
  {{- /* A limit with no request is the request too. */}}
  {{- $resources := include "kvrelay.resources" (list $ $component) | fromYaml }}
  {{- range $resource, $quantity := mergeOverwrite dict ($resources.limits | default dict) ($resources.requests | default dict) }}
    {{- $each := include "kvrelay.thousandths" $quantity | int64 }}
    {{- if not $each }}{{ continue }}{{ end }}
    {{- $_ := set $totals $resource (mul $each $own.replicas | add (get $totals $resource)) }}
    {{- $room := 0 }}
    {{- range $matching }}
      {{- $room = add $room (div (include "kvrelay.thousandths" (dig "status" "allocatable" $resource 0 .)) $each) }}
    {{- end }}
    {{- if lt (int $room) (int $own.replicas) }}
      {{- $problems = append $problems (printf "%s needs %v Pod(s) with %v %s each, and its nodes have room for %d" $component $own.replicas $quantity $resource $room) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $resource, $needed := ternary $totals dict (empty $problems) }}
  {{- $offered := 0 }}
  {{- range $usable }}
    {{- $offered = add $offered (include "kvrelay.thousandths" (dig "status" "allocatable" $resource 0 .)) }}
  {{- end }}
  {{- if lt (int64 $offered) (int64 $needed) }}
    {{- $problems = append $problems (printf "routers and workers need %s %s in all, and their nodes have %s" (include "kvrelay.amount" (list $resource $needed)) $resource (include "kvrelay.amount" (list $resource $offered))) }}
  {{- end }}
{{- end }}
{{- with $problems }}
  {{- fail (printf "the cluster is too small: %s. If nodes are added on demand, set checkCapacity=false" (join "; " .)) }}
{{- end }}

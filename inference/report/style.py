"""The page's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1a2230; --soft: #5c6779;
  --rule: #e1e5eb; --primary: #2563c9; --secondary: #d9771a; --good: #14753f; --bad: #bb2d2d; }
@media (prefers-color-scheme: dark) { :root { --page: #12161c; --card: #1b212a; --ink: #e6eaf0;
  --soft: #9ba7b8; --rule: #2f3846; --primary: #6ea5ff; --secondary: #f0a355; --good: #5fcf8e;
  --bad: #ff8585; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif;
  font-variant-numeric: tabular-nums; }
main { max-width: 1160px; margin: auto; padding: 28px clamp(12px, 3vw, 28px) 40px; }
h1, h2, h3, p, figure, dl, dd { margin: 0; overflow-wrap: anywhere; }
h1 { font-size: 26px; }
h2 { font-size: 19px; margin-top: 30px; }
h3 { font-size: 15px; }
.note, dt, footer { color: var(--soft); font-size: 13px; }
footer { margin-top: 30px; }
header dl { display: flex; flex-wrap: wrap; gap: 6px 28px; margin: 8px 0 18px; }
.card { background: var(--card); border: 1px solid var(--rule); border-radius: 10px; padding: 12px 14px;
  min-width: 0; break-inside: avoid; }
section > .card, .tiles, .charts, .alert { margin-top: 12px; }
.alert { border-left: 5px solid; }
.alert span { color: var(--ink); }
.good { color: var(--good); border-left-color: var(--good); }
.bad { color: var(--bad); border-left-color: var(--bad); }
.tiles { display: flex; flex-wrap: wrap; gap: 12px; }
.tiles .card { flex: 1 1 135px; min-width: min-content; }
.tiles h3 { font-size: 13px; white-space: nowrap; }
.tiles b { display: block; font-size: 26px; font-weight: 600; }
.tiles > :first-child b { color: var(--primary); }
.tiles .note { font-size: 12px; }
.charts { display: grid; gap: 12px; grid-template-columns: repeat(auto-fill, minmax(min(300px, 100%), 1fr)); }
.charts.four { grid-template-columns: repeat(auto-fill, minmax(min(255px, 100%), 1fr)); }
svg { display: block; width: 100%; }
figure svg { margin-top: 8px; }
svg text { fill: var(--soft); font-size: 12px; }
.rule { stroke: var(--rule); }
.mark { stroke: var(--soft); }
.primary { color: var(--primary); }
.secondary { color: var(--secondary); }
.guide { color: var(--soft); }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round; }
.guide polyline { stroke-width: 1; stroke-dasharray: 4 4; }
circle, figure rect { fill: currentColor; }
figure rect { fill-opacity: .6; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 14px; justify-content: center; font-size: 13px; }
.legend i { display: inline-block; width: 14px; margin: 0 5px 3px 0; border-top: 3px solid; }
.legend .guide { border-top: 1px dashed; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 14px; }
th, td { padding: 5px 0 5px 18px; text-align: right; white-space: nowrap; }
th:first-child { padding-left: 0; text-align: left; white-space: normal; overflow-wrap: anywhere;
  min-width: 7em; max-width: 24em; }
thead th { color: var(--soft); font-size: 13px; font-weight: 500; }
tbody th { font-weight: 500; }
tbody tr { border-top: 1px solid var(--rule); }
.interval { width: 140px; margin-left: auto; }
@media (max-width: 600px) { table { font-size: 13px; } th, td { padding-left: 10px; }
  .interval { width: 100px; } }
.shares { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(250px, 100%), 1fr));
  gap: 8px 28px; font-size: 14px; }
.shares p { display: flex; justify-content: space-between; gap: 10px; }
.shares p > :last-child { flex: none; }
.bar { position: relative; height: 5px; background: var(--rule); border-radius: 3px; }
.bar i { position: absolute; height: 100%; background: var(--primary); border-radius: 3px; }
.bad .bar i { background: var(--bad); }
.bar u { position: absolute; top: -2px; height: 9px; border-left: 2px solid var(--ink); }
.diagram { margin: 6px auto; }
.diagram text { font: 11px ui-monospace, Menlo, Consolas, monospace; }
.diagram .name { fill: var(--ink); }
.diagram rect { fill: var(--card); stroke: var(--soft); }
.diagram .data rect { fill: var(--page); stroke: var(--ink); }
.diagram .table rect { stroke: var(--primary); stroke-width: 2; }
.edge { fill: none; stroke: var(--soft); stroke-opacity: .7; }
"""

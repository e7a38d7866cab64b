"""The report's page, for Jinja with automatic escaping."""

TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Segmentation evaluation</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.2rem 0 .3rem } h3 { margin: 1.2rem 0 .2rem; font-size: 1rem }
p, li, figcaption { overflow-wrap: anywhere } p, small { color: #566270 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #dde2e8 }
thead th { border-bottom: 2px solid #566270; vertical-align: bottom }
small { display: block; font-weight: normal }
.plots { width: 100% } .plots .plot { width: {{ 72 // axes | length }}%; padding: 0 .4rem }
svg { display: block; width: 100%; min-width: 9rem; font: 11px system-ui, sans-serif }
line { stroke: #dde2e8 } .median { stroke: #1c2530; stroke-width: 2 } rect { fill: #cfe0f3 }
circle { fill: #1b5fa8; opacity: .55 } circle.empty { fill: #c8321e; opacity: .85 }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(32rem, 100%), 1fr)); gap: 1.2rem }
figure { margin: 0; break-inside: avoid } figure div { display: flex; gap: 4px; background: #000 }
img { flex: 1; min-width: 0; height: 18rem; object-fit: contain }
.swatch { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 .8em }
</style>
</head>
<body>
<h1>Segmentation evaluation</h1>
<ul>{% for note in notes %}<li>{{ note }}</li>{% endfor %}</ul>

{% macro names(cell) %}{% for name in cell %}<td>{{ name }}</td>{% endfor %}{% endmacro %}
{% set name_headings %}<th>Site</th><th>Structure</th><th>Method</th>{% endset %}

<h2>Summary</h2>
<p>The mean over cases and its 95% interval from {{ resamples }} bootstrap resamples of the cases. With several runs,
&plusmn; is the standard deviation of their means. Averages weigh each column alike.
{% if "nsd" in axes %}NSD has a tolerance of {{ "%g" | format(tolerance_mm) }} mm.{% endif %}</p>
{% for metric in axes %}
<h3>{{ display.TITLES[metric] }} ({{ "higher" if metric in display.SHARES else "lower" }} is better)</h3>
<div class="scroll"><table>
<thead><tr><th>Method</th>
{% for site, structure in columns %}<th><small>{{ site }}</small>{{ structure }}</th>{% endfor %}</tr></thead>
{% for method in methods %}
<tr><th>{{ method }}</th>
  {% for column in columns %}
    {% set found = summary.estimates.get(column + (method,)) %}
<td>{% if found %}{{ display.mean(found[metric], metric) | replace("+-", "\u00b1") }}
<small>{{ display.interval(found[metric], metric) }}</small>{% else %}-{% endif %}</td>
  {% endfor %}
</tr>
{% endfor %}
</table></div>
{% endfor %}

{% if differences %}
<h2>Paired differences</h2>
<p>On the same cases. Bold where the 95% interval excludes 0, with no correction for the number of comparisons.</p>
<div class="scroll"><table>
<thead><tr>{{ name_headings }}<th>Minus</th>
{% for metric in axes %}<th>{{ display.TITLES[metric] }}</th>{% endfor %}</tr></thead>
{% for (cell, other), estimates in differences.items() %}
<tr>{{ names(cell) }}<td>{{ other }}</td>
  {% for metric in axes %}
    {% set low, high = estimates[metric].interval %}
<td{% if low > 0 or high < 0 %} style="font-weight: bold"{% endif %}>{{ display.mean(estimates[metric], metric, "+") }}
<small>{{ display.interval(estimates[metric], metric, "+") }}</small></td>
  {% endfor %}
</tr>
{% endfor %}
</table></div>
{% endif %}

<h2>Distributions</h2>
<p>A dot for each case and run, red if a mask is empty; point at one for its name. Boxes show the quartiles.
Distances are on a logarithmic scale.</p>
<div class="scroll"><table class="plots">
<thead><tr>{{ name_headings }}
{% for metric, axis in axes.items() %}
<th class="plot">{{ display.TITLES[metric] }}<svg height="18">
  {% for tick, text in axis.ticks.items() %}
<text x="{{ axis.position(tick) }}%" y="13" text-anchor="middle">{{ text }}</text>
  {% endfor %}
</svg></th>
{% endfor %}
</tr></thead>
{% for cell, results in summary.results.items() if results | selectattr("scores") | list %}
  {% set scored = results | selectattr("scores") | list %}
<tr>{{ names(cell) }}
  {% for metric, axis in axes.items() %}
    {% set lower, median, upper = axis.quartiles(scored) %}
<td class="plot"><svg height="40">
    {% for x in axis.ticks %}
<line x1="{{ axis.position(x) }}%" x2="{{ axis.position(x) }}%" y2="40"/>
    {% endfor %}
<rect x="{{ lower }}%" width="{{ (upper - lower) | round(2) }}%" y="6" height="28"/>
    {% for result in scored %}
<circle cx="{{ axis.position(result.get(metric)) }}%" cy="{{ 9 + (loop.index * 9) % 23 }}" r="2.5"
{%- if result.empty %} class="empty"{% endif %}>
<title>{{ result.case }}: {{ display.number(result.get(metric), metric) }}</title></circle>
    {% endfor %}
<line class="median" x1="{{ median }}%" x2="{{ median }}%" y1="6" y2="34"/></svg></td>
  {% endfor %}
</tr>
{% endfor %}
</table></div>

<h2>Cases and empty masks</h2>
<p>Two empty masks score 100% and a distance of 0. If only one is empty, they score 0% and the image's diagonal.
Both are part of the means, except that MoSE's protocol has no slice to score in an empty reference.
Empty masks are counted over all runs.</p>
<div class="scroll"><table>
<thead><tr>{{ name_headings }}<th>Cases scored</th><th>Runs</th>
{% for kind in empty_kinds %}<th>Empty: {{ kind }}</th>{% endfor %}</tr></thead>
{% for cell in summary.results %}
  {% set counts = summary.counts(cell) %}
<tr>{{ names(cell) }}{% for kind in ("cases", "runs") + empty_kinds %}<td>{{ counts[kind] }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>

{% if pictures %}
<h2>Worst cases</h2>
<p>By Dice, in the axial and the coronal slice with the most wrong voxels.
{% for name, colour in key.items() %}<span class="swatch" style="background: rgb{{ colour }}"></span>{{ name }}
{% endfor %}</p>
<div class="pictures">
{% for picture in pictures %}
  {% set result = picture.result %}
<figure><div>
  {% for view in picture.views %}
<img src="{{ data_url(view) }}" alt="{{ result.structure }} in {{ result.case }}">
  {% endfor %}
</div>
<figcaption><b>{{ result.case }}</b>: {{ result.structure }}, Dice {{ display.number(result.get("dice"), "dice") }}%
<small>{{ result.run.site.name }}, {{ result.run.method.name }}, run {{ result.run.number }}. {{ picture.remark }}
</small></figcaption></figure>
{% endfor %}
</div>
{% endif %}
</body>
</html>
"""

key: [origin, time_hour]
columns:
  humid: {min: 0, max: 100}
  dewp: {max: temp}
  wind_dir: {period: 360}    # an angle: 350 and 10 are close
  wind_gust: {fill: false}   # reported only when there is a gust
steps:
  - {method: auto}   # finds the stations and their hours by itself

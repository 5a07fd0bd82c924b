# yaml-language-server: $schema=../catalog.schema.json
version: 1

defaults:
  base_url: ${WEATHER_URL:-https://weather.example}
  headers:
    X-API-Key: ${WEATHER_KEY}
  timeout: 10

tools:
  - name: get_weather
    description: Use when asked about the weather in a city right now.
    url: /cities/{city}
    parameters:
      type: object
      properties:
        city: {type: string, description: "Its name in English, such as Paris."}
      required: [city]
    fields:
      temperature: [temp, main.temp]
      condition: {paths: [weather, status], default: unknown}
    fallback: {last_good: 600}

  - name: subscribe
    description: Use to order storm warnings for a city. They are charged by the day.
    method: POST
    url: /subscriptions
    parameters:
      type: object
      properties:
        city: {type: string, description: Its name in English.}
        days: {type: integer, minimum: 1, description: How long the warnings go on.}
      required: [city, days]
    idempotency_header: Idempotency-Key
    approval:
      unless: {days: {at_most: 7}}

openapi:
  - document: library.openapi.yaml
    base_url: ${LIBRARY_URL}
    credentials:
      libraryKey: ${LIBRARY_KEY}
    overrides:
      discard_book: {approval: true}

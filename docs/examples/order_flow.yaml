name: handle_lost_parcel
description: Refund a good customer whose parcel is lost, and apologise to anyone else.
steps:
  - id: order
    tool: find_order
    input:
      order_id: $.user_input.order_id

  - id: parcel
    tool: track_parcel
    input:
      number: $.steps.order.output.parcel

  # This needs neither step above, so it runs beside them.
  - id: customer
    tool: get_tier
    input:
      user_id: $.user_input.user_id

  - if:
      condition: $.steps.parcel.output.status == 'lost' and $.steps.customer.output.tier > 3
    then:
      - id: refund
        tool: offer_refund
        input:
          order_id: $.user_input.order_id
          amount: $.steps.order.output.total
    else:
      - id: apology
        tool: send_apology
        input:
          user_id: $.user_input.user_id
